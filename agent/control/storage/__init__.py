"""The database. Each function takes a connection, whose transaction is the caller's."""
