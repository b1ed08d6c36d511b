from warmlm.inference.problem import Problem as Problem
