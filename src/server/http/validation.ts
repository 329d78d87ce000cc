/** Validates requests against Zod schemas. An error names the field, the rejected value and the expected one. */
import type { FastifySchemaCompiler } from 'fastify';
import { z } from 'zod';
import { inspectValue } from '../../base/errors/errors.ts';
import { redactPasswords } from '../../base/errors/redact.ts';
import { formatCount } from '../../base/settings/units.ts';

const MAX_REPORTED_ISSUES = 5;
const MAX_LOCATION_LENGTH = 100;
/** Matches the locations where a string may contain secrets in any form, such as JSON that was encoded twice. */
const SECRET_LOCATION_PATTERN = /^body(\/(params|settings))?$/;

/** Omits the content of objects and arrays, which may contain secrets. */
function formatRejectedValue(value: unknown, location: string): string {
  if (typeof value === 'object' && value !== null) return Array.isArray(value) ? 'an array' : 'an object';
  if (typeof value !== 'string') return inspectValue(value);
  if (SECRET_LOCATION_PATTERN.test(location)) return `a string of ${formatCount(value.length)} characters`;
  return inspectValue(redactPasswords(value));
}

function getFieldNames(schema: z.core.$ZodType): string[] {
  if (schema instanceof z.ZodOptional || schema instanceof z.ZodNullable) return getFieldNames(schema.unwrap());
  return schema instanceof z.ZodObject ? Object.keys(schema.shape) : [];
}

function formatExpectation(issue: z.core.$ZodIssue): string {
  if (issue.code === 'invalid_type') return `expected type ${issue.expected === 'record' ? 'object' : issue.expected}`;
  // Zod's own messages start with a category, such as "Too big: ".
  return issue.message.replace(/^[\w ]+: (?=expected )/, '');
}

function formatIssue(issue: z.core.$ZodIssue, schema: z.ZodType, httpPart: string, data: unknown): string {
  const location = [httpPart, ...issue.path].join('/').slice(0, MAX_LOCATION_LENGTH);
  if (issue.code === 'unrecognized_keys') {
    // Only the root of a request schema is a strict object.
    const expectedFields = getFieldNames(schema).join(', ');
    return `${location} has the unknown field ${inspectValue(redactPasswords(issue.keys[0]))}: expected only ${expectedFields}.`;
  }
  // Read from `data`, because `issue.input` is the value after any transform.
  const value = issue.path.reduce((parent, key) => (parent as Record<PropertyKey, unknown> | undefined)?.[key], data);
  const actual = value === undefined ? 'is missing' : `cannot be ${formatRejectedValue(value, location)}`;
  return `${location} ${actual}: ${formatExpectation(issue)}.`;
}

/** Fastify gives the returned `error` status 400. */
export const compileValidator: FastifySchemaCompiler<z.ZodType> =
  ({ schema, httpPart = 'request' }) =>
  (data) => {
    const result = schema.safeParse(data);
    if (result.success) return { value: result.data };
    const issues = result.error.issues.slice(0, MAX_REPORTED_ISSUES);
    return { error: new Error(issues.map((issue) => formatIssue(issue, schema, httpPart, data)).join(' ')) };
  };
