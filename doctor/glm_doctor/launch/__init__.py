"""Start the user's programs so that they can import our code: for `run`, and for the rehearsal's child."""
