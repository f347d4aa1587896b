"""Fills a rebuilt model: both sides become lists of parts, which are paired and then converted."""
