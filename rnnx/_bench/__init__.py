"""The benchmark. Its peers are imported only in processes of their own."""
