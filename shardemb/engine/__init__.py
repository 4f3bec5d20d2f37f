"""What the modules do: lookups, their gradients, and the exchanges that both need."""
