"""`infer`, backend selection and the strategies that split a query into subqueries."""
