"""See which states a StaTeS-SQL run gives which β."""
