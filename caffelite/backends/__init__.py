"""Each back end compiles the operations of `caffelite.ir` for one kind of processor."""
