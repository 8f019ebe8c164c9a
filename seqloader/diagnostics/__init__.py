"""Reports on a chain or a loader: what it holds, which fast paths apply, where time goes."""
