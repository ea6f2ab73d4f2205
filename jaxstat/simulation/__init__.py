"""Monte Carlo studies: data are generated and fitted in one compiled program."""
