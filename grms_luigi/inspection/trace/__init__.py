"""`grms trace`: runs jobs one record at a time, and shows what each record was derived from."""
