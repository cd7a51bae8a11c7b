"""The trust services over HTTP, and the calls to them."""
