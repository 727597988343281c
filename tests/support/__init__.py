"""What the op tests share: back ends, random problems, and comparison with the reference."""
