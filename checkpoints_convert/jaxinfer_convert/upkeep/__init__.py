"""Keeping the cache within its size, without taking what a process uses. None of it needs JAX."""
