/** Returned by a cell parser on failure. `cause` follows the cell's text in the error message: "is not a date". */
export class InvalidCell {
  constructor(
    readonly cause: string,
    readonly hint: string,
  ) {}
}

export const READ_AS_STRING_HINT = "or read the column as 'string' and convert it in a map.";
