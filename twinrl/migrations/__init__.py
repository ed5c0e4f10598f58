"""The one door for old files. This is the only code that knows of an earlier release.

A file of an earlier format is rewritten in memory, as it is opened, into today's format. Every default that it relied
on is written out here, so that no other code tests a version or looks for a missing key.
"""
