(* A pet-server starts from this file. *)
