"""What people read: pages, tables and summaries."""
