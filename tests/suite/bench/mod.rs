//! `warmfs bench`.

mod directory;
mod python;

use serde_json::Value;

use crate::support::Finished;

/// One field of every object in a list, as a list.
fn column(list: &Value, field: &str) -> Value {
    list.as_array().unwrap().iter().map(|item| item[field].clone()).collect()
}

#[track_caller]
fn number(value: &Value) -> f64 {
    value.as_f64().expect("a number")
}

#[track_caller]
fn assert_close(measured: &Value, expected: f64) {
    assert!((number(measured) / expected - 1.0).abs() < 1e-6, "{measured} is not {expected}");
}

#[track_caller]
fn partial_report(finished: Finished, code: i32) -> Value {
    let report: Value = serde_json::from_str(&finished.expect_code(code).stdout).unwrap();
    assert_eq!(report["is_partial"], true);
    report
}
