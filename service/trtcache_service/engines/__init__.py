"""The operations of the service. The HTTP routes and the commands both call them."""
