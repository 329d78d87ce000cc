/** Strict parsing of job params. A constructor declares a required param, and a value declares a default. */

import { MillraceError } from '../base/errors/errors.ts';
import { findClosestName } from '../base/errors/suggest.ts';
import { booleanType, parseValue, type ValueType } from '../base/settings/setting-types.ts';
import { parseNumber } from '../base/settings/units.ts';
import type { ParamInfo } from '../plan/job.ts';
import { parseDate } from './csv/dates.ts';
import { parseBigint } from './csv/numbers.ts';

type Constructor = StringConstructor | NumberConstructor | BooleanConstructor | BigIntConstructor | DateConstructor;
export type ParamDeclarations = Record<string, Constructor | string | number | boolean | bigint | Date>;

// biome-ignore format: a row for each type
type ParamValue<D> =
  D extends StringConstructor | string ? string
  : D extends NumberConstructor | number ? number
  : D extends BooleanConstructor | boolean ? boolean
  : D extends BigIntConstructor | bigint ? bigint
  : Date;

export type Params<P> = { [Name in keyof P]: ParamValue<P[Name]> };

const isTextual = (value: unknown) => typeof value === 'string' || typeof value === 'number';
const isDate = (value: unknown) => value instanceof Date && !Number.isNaN(value.getTime());

/** Creates a value type from a CSV cell parser. No style is passed, so localized formats are not accepted. */
function createCellValueType(
  parseText: (text: string) => unknown,
  expected: string,
  isValid: (value: unknown) => boolean,
): ValueType<unknown> {
  return {
    expected,
    parse(provided) {
      const value = isTextual(provided) ? parseText(String(provided).trim()) : provided;
      return isValid(value) ? value : undefined;
    },
  };
}

const PARAM_TYPES = new Map<unknown, ValueType<unknown>>([
  [String, { expected: 'text', parse: (value) => (typeof value === 'string' ? value : undefined) }],
  [
    Number,
    {
      expected: 'a number',
      parse: (value) => (value === Infinity ? value : isTextual(value) ? parseNumber(String(value)) : undefined),
    },
  ],
  [Boolean, booleanType],
  [BigInt, createCellValueType(parseBigint, 'an integer', (value) => typeof value === 'bigint')],
  [Date, createCellValueType(parseDate, 'a date such as 2026-03-04 or 2026-03-04T10:00:00Z', isDate)],
]);

export const getParamType = (declaration: unknown) =>
  PARAM_TYPES.get(typeof declaration === 'function' ? declaration : declaration?.constructor);

export function parseParams<P extends ParamDeclarations>(
  declarations: P,
  provided: Record<string, unknown>,
): Params<P> {
  const names = Object.keys(declarations);
  const unknownName = Object.keys(provided).find((name) => !names.includes(name));
  if (unknownName !== undefined) {
    const suggestion = findClosestName(unknownName, names, 3);
    throw new MillraceError('BAD_PARAM', `The job has no param named ${unknownName}.`, {
      hint: suggestion ? `Did you mean ${suggestion}?` : `The declared params are: ${names.join(', ') || 'none'}.`,
    });
  }
  const entries = Object.entries(declarations).map(([name, declaration]) => {
    const value = Object.hasOwn(provided, name) ? provided[name] : undefined;
    if (value !== undefined)
      return [
        name,
        parseValue(getParamType(declaration) as ValueType<unknown>, value, `The param ${name}`, 'BAD_PARAM'),
      ];
    if (typeof declaration !== 'function') return [name, declaration];
    throw new MillraceError('BAD_PARAM', `The job needs the param ${name}.`, {
      hint: `Pass it with -p ${name}=VALUE.`,
    });
  });
  return Object.fromEntries(entries) as Params<P>;
}

export function inspectParams(declarations: ParamDeclarations, provided: Record<string, unknown>): ParamInfo[] {
  const entries = Object.entries(declarations);
  const isMissing = ([name, declaration]: (typeof entries)[number]) =>
    typeof declaration === 'function' && provided[name] === undefined;
  parseParams(Object.fromEntries(entries.map((entry) => (isMissing(entry) ? [entry[0], ''] : entry))), provided);
  return entries.map(([name, declaration]) => {
    if (typeof declaration === 'function') return { name, type: declaration.name.toLowerCase() };
    const text = declaration instanceof Date ? declaration.toISOString() : String(declaration);
    return { name, type: declaration.constructor.name.toLowerCase(), default: text };
  });
}

/** Validates `provided` against the result of `inspectParams`, for callers that have not loaded the job. */
export function checkParams(declared: ParamInfo[], provided: Record<string, unknown>): void {
  const constructors = [...PARAM_TYPES.keys()] as Constructor[];
  const paramsToCheck = declared.filter((param) => param.default === undefined || Object.hasOwn(provided, param.name));
  const toDeclaration = (param: ParamInfo) =>
    (paramsToCheck.includes(param) && constructors.find(({ name }) => name.toLowerCase() === param.type)) || '';
  parseParams(Object.fromEntries(declared.map((param) => [param.name, toDeclaration(param)])), provided);
}
