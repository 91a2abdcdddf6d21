"""Workers and daemons share these messages, and the client and server that exchange them."""
