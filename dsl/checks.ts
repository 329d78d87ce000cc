/** Job files are not type-checked when they run, so the DSL checks its arguments itself. */

import { inspectValue, MillraceError } from '../src/base/errors/errors.ts';
import { redactPasswords } from '../src/base/errors/redact.ts';
import { findClosestName } from '../src/base/errors/suggest.ts';

export function checkArgument(isValid: boolean, subject: string, value: unknown, expected: string): void {
  if (isValid) return;
  // Redact before `inspectValue` truncates, which could remove the `@` that ends a password.
  const text = inspectValue(typeof value === 'string' ? redactPasswords(value) : value);
  throw new MillraceError('BAD_JOB', `${subject} cannot be ${text}.`, { hint: `It must be ${expected}.` });
}

export function checkFunction<F>(value: F, subject: string): F {
  checkArgument(typeof value === 'function', subject, value, 'a function');
  return value;
}

export function checkOptions(options: object, knownNames: readonly string[], functionName: string): void {
  checkArgument(
    typeof options === 'object' && options !== null,
    `The options of ${functionName}`,
    options,
    'an object',
  );
  const unknownName = Object.entries(options).find(
    ([name, value]) => value !== undefined && !knownNames.includes(name),
  )?.[0];
  if (unknownName === undefined) return;
  const suggestion = findClosestName(unknownName, knownNames, 3);
  throw new MillraceError('BAD_JOB', `${functionName} has no option named ${unknownName}.`, {
    hint: suggestion ? `Did you mean ${suggestion}?` : `Valid options: ${knownNames.join(', ') || 'none'}.`,
  });
}
