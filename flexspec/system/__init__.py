"""This machine and this build. The build imports these modules too, so they stay light."""
