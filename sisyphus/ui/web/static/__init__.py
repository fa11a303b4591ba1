"""The files that the page loads. As a package, this folder gets into every build."""
