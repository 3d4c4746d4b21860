"""The experiments of the OpFlow paper. docs/paper.md gives their results."""
