"""Landmarks of a series: a trend is fitted under uncertain noise, and its shapes are tested."""
