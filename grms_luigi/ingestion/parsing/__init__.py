"""Parse raw cells into typed values, and raw tables into interactions."""
