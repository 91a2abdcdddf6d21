"""An engine turns a Request into Events. This package holds the engines and all that runs them."""
