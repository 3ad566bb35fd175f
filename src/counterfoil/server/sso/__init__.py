"""Single sign-on for the console, by OpenID Connect."""
