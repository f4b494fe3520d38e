"""Faster implementations of single layers."""
