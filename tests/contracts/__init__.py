"""What every engine must do. tests/cluster runs the same classes on the real schedulers."""
