"""Several engines behind one set of routes, on Ray Serve. `application.build` is public."""
