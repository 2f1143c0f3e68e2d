"""`rt.load` and `rt.fit`: match names, adapt shapes, report, then write."""
