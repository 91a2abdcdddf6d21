"""Each module holds a public function of the `workbench` package."""
