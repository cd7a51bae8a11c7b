"""`flf experiment`: train under Flower with attackers, then score the audited evidence."""
