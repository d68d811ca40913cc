"""The classes that users' scripts call. `graphshard` exports them."""
