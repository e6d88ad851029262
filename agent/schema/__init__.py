"""What is published or stored: the status, reports and their parts."""
