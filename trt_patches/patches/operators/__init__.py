"""Converters, and what decides which operators reach one."""
