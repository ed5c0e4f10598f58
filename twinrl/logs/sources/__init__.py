"""Turn files, folders, tables and data frames into chunks of rows."""
