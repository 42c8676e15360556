use super::*;

const DIR: u32 = libc::S_IFDIR;
const FILE: u32 = libc::S_IFREG;

fn table() -> Nodes {
    let (source, table) = (Source::open(Path::new("/dev")).unwrap(), Table::open(Table::create().unwrap()).unwrap());
    let mut nodes = Nodes::restore(Arc::new(source), Arc::new(table), Box::new(|_, _| {}));
    nodes.add_root(&Attrs { mode: DIR, ..Attrs::default() }, 0);
    nodes
}

fn find(nodes: &mut Nodes, parent: NodeId, name: &str, mode: u32, inode: u64, links: u32) -> NodeId {
    nodes.found(parent, name.as_ref(), &Attrs { mode, inode, links, birth: 1, ..Attrs::default() }, monotonic_ns())
}

#[test]
fn nothing_is_left_once_the_kernel_has_forgotten_everything() {
    let mut nodes = table();
    let dir = find(&mut nodes, NodeId::ROOT, "dir", DIR, 2, 2);
    let file = find(&mut nodes, dir, "a", FILE, 3, 2);
    assert_eq!(find(&mut nodes, NodeId::ROOT, "b", FILE, 3, 2), file);
    nodes.forget(dir, 1);
    assert_eq!(nodes.paths(file), [Path::new("b").into(), Path::new("dir/a").into()]);
    nodes.forget(file, 2);
    let with_one_number = ["old", "new"].map(|name| find(&mut nodes, NodeId::ROOT, name, FILE, 4, 1));
    assert_eq!(nodes.by_inode.len(), 1);
    with_one_number.into_iter().for_each(|id| assert!(nodes.forget(id, 1)));
    assert_eq!((nodes.nodes.len(), nodes.children.len(), nodes.by_inode.len(), nodes.more_links.len()), (1, 0, 0, 0));
}

#[test]
fn reused_inode_number_under_another_name_is_another_node() {
    let mut nodes = table();
    assert_ne!(find(&mut nodes, NodeId::ROOT, "old", FILE, 3, 1), find(&mut nodes, NodeId::ROOT, "new", FILE, 3, 1));
}

#[test]
fn new_link_leads_to_the_latest_node_of_its_inode_number_whichever_is_forgotten() {
    for forgets_first in [false, true] {
        let mut nodes = table();
        let [first, second] = ["old", "new"].map(|name| find(&mut nodes, NodeId::ROOT, name, FILE, 3, 1));
        nodes.forget(if forgets_first { first } else { second }, 1);
        let linked = find(&mut nodes, NodeId::ROOT, "link", FILE, 3, 2);
        assert!(linked != first && (linked == second || !forgets_first));
    }
}

#[test]
fn link_made_anew_with_its_old_inode_number_is_another_node() {
    let mut nodes = table();
    let [old, new] = [1, 2].map(|seconds| {
        let mtime = crate::source::Timestamp { seconds, nanoseconds: 0 };
        let attrs = Attrs { mode: libc::S_IFLNK, inode: 3, links: 1, mtime, ..Attrs::default() };
        nodes.found(NodeId::ROOT, "latest".as_ref(), &attrs, monotonic_ns())
    });
    assert_ne!(old, new);
}

#[test]
fn stat_begun_before_we_gave_a_name_does_not_take_it_away() {
    let attrs = |inode| Attrs { mode: FILE, inode, links: 1, birth: 1, ..Attrs::default() };
    let (root, old, new) = (NodeId::ROOT, OsStr::new("old"), OsStr::new("new"));
    for change in ["rename", "link", "create"] {
        for late_answer in [(new, None), (old, Some(3)), (new, Some(4))] {
            let mut nodes = table();
            let (mut file, began) = (find(&mut nodes, root, "old", FILE, 3, 1), monotonic_ns());
            nodes.detach(root, old);
            match change {
                "rename" => nodes.move_to(file, root, new),
                "link" => nodes.linked(file, root, new),
                _ => file = nodes.made(root, new, &attrs(5), monotonic_ns()),
            }
            let known = nodes.get(file).unwrap().attrs;
            assert_eq!(nodes.observe(file, &known, monotonic_ns()), None);
            match late_answer {
                (name, Some(inode)) => _ = nodes.found(root, name, &attrs(inode), began),
                (name, None) => nodes.missed(root, name, began),
            }
            assert_eq!(nodes.paths(file), [Path::new("new").into()], "{change}, then {late_answer:?}");
        }
    }
}

#[test]
fn directory_moved_below_its_child_makes_no_cycle() {
    let mut nodes = table();
    let outer = find(&mut nodes, NodeId::ROOT, "outer", DIR, 2, 2);
    let inner = find(&mut nodes, outer, "inner", DIR, 3, 2);
    let moved = find(&mut nodes, inner, "outer", DIR, 2, 2);
    assert_eq!(nodes.path(moved).unwrap(), Path::new("outer/inner/outer"));
}

#[test]
fn inherited_lookup_count_at_its_limit_stays_there() {
    let mut nodes = table();
    let file = find(&mut nodes, NodeId::ROOT, "a", FILE, 3, 1);
    nodes.change_lookups(file, |_| u64::MAX);
    let mut successor = Nodes::restore(nodes.source, nodes.table, nodes.demote);
    assert_eq!(find(&mut successor, NodeId::ROOT, "a", FILE, 3, 1), file);
    assert_eq!(successor.get(file).unwrap().lookups, u64::MAX);
}
