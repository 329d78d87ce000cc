/**
 * Projection pushdown: the record fields that downstream operators can access. A reader may skip the other fields.
 * The analysis is conservative (it may include unused fields), so projection never changes a result.
 */

/** Either the entire value (`'all'`), or the required fields by name. */
export type Fields = 'all' | ReadonlyMap<string, Fields>;

export const NO_FIELDS: Fields = new Map();

/** Returns the required subfields of the field `name`, or `undefined` if that field is not required. */
export const getNestedFields = (fields: Fields, name: string): Fields | undefined =>
  fields === 'all' ? 'all' : fields.get(name);

export function mergeFields(...fieldSets: (Fields | undefined)[]): Fields {
  const merged = new Map<string, Fields>();
  for (const fieldSet of fieldSets) {
    if (fieldSet === 'all') return 'all';
    for (const [name, nestedFields] of fieldSet ?? []) merged.set(name, mergeFields(merged.get(name), nestedFields));
  }
  return merged;
}

/** Returns `value` with only the required `fields`. */
export function projectFields(value: unknown, fields: Fields): unknown {
  if (fields === 'all' || typeof value !== 'object' || value === null || Array.isArray(value)) return value;
  const projected: Record<string, unknown> = {};
  for (const name in value) {
    const nestedFields = fields.get(name);
    if (nestedFields) projected[name] = projectFields(value[name as keyof object], nestedFields);
  }
  return projected;
}
