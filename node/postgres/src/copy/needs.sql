-- What each object that a user made needs. Ids below 16384 are the system's.
WITH edges (class, id, needed_class, needed) AS (
    -- A sequence is made before the table that owns it, and a foreign key is added only if the
    -- table that it refers to is there.
    SELECT classid, objid, refclassid, refobjid FROM pg_depend
    WHERE deptype IN ('n', 'a', 'i', 'e') AND objid >= 16384 AND refobjid >= 16384
        AND NOT (classid = 'pg_class'::regclass AND deptype = 'a'
            AND objid IN (SELECT seqrelid FROM pg_sequence))
        AND NOT (classid = 'pg_constraint'::regclass
            AND objid IN (SELECT oid FROM pg_constraint WHERE contype = 'f'))
    -- The rest are parts that are made together with their whole.
    UNION SELECT 'pg_type'::regclass, reltype, 'pg_class'::regclass, oid
        FROM pg_class WHERE relkind = 'c'
    UNION SELECT 'pg_type'::regclass, contypid, 'pg_constraint'::regclass, oid
        FROM pg_constraint WHERE contypid >= 16384 AND convalidated
    UNION SELECT 'pg_constraint'::regclass, oid, 'pg_class'::regclass, conindid
        FROM pg_constraint WHERE contype IN ('p', 'u', 'x') AND oid >= 16384
    UNION SELECT 'pg_class'::regclass, adrelid, 'pg_attrdef'::regclass, d.oid
        FROM pg_attrdef d JOIN pg_attribute ON attrelid = adrelid AND attnum = adnum
        WHERE attgenerated <> ''
    -- The server does not know which functions a body calls, so go by the words in it.
    UNION SELECT 'pg_proc'::regclass, caller, 'pg_proc'::regclass, callee.oid
        FROM (SELECT DISTINCT oid AS caller, word[1] AS word
            FROM pg_proc, regexp_matches(prosrc, '(\w+)"?\s*\(', 'g') word WHERE oid >= 16384) calls
        JOIN pg_proc callee ON lower(callee.proname::text) = lower(word) AND callee.oid >= 16384
)
SELECT * FROM (
    SELECT pg_describe_object(class, id, 0), pg_describe_object(needed_class, needed, 0)
    FROM edges OFFSET 0) named (object, needed)
WHERE object IS NOT NULL AND needed IS NOT NULL
