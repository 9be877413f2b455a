"""The command line and what it runs. The compiler never imports them."""
