"""Pure logic and the types that both ends share. No I/O and no clock."""
