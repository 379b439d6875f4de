"""The Program, its integers and its errors."""
