"""Mixtures of experts: routing, the products and their sum."""
