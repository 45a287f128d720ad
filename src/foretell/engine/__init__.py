"""The one loop: propose a tree, run the target, walk the tree, keep the path."""
