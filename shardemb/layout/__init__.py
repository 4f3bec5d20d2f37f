"""Tables, their layouts and the routes between ranks: no kernels and no collectives."""
