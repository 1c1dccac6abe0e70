"""What each transform did, as data and as a page."""
