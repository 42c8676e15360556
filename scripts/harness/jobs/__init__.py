"""Programs that the harness runs in processes of their own, some under other interpreters."""
