"""The pinned upstream, the series, and the patched tree that joins them."""
