"""The built-in ops. Each widens half precision to float32, computes, and rounds once."""
