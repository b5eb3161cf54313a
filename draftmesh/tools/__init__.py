"""Programs that users run. Nothing else imports them."""
