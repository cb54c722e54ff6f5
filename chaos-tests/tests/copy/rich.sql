create schema "Odd ""Schema""";
create schema tools;
create extension citext schema tools;
create extension btree_gist;
create collation tools.plain (lc_collate = 'C', lc_ctype = 'C');
create type mood as enum ('sad', 'it''s ok', 'happy');
alter type mood add value 'calm' before 'happy';
create function tools.floor_price() returns numeric immutable language sql return 0;
create function tools.is_price(n numeric) returns bool immutable language plpgsql
    as $$ begin return n >= tools.floor_price(); end $$;
create domain price as numeric(10, 2) default 1 not null check (tools.is_price(value));
create type address as (street text collate tools.plain, mood mood, rent price);
create type span as range (subtype = float8, subtype_diff = float8mi);
create sequence tickets start 5 increment 10 cache 2;
create sequence tools.unused as smallint cycle;
select nextval('tickets'), setval('tools.unused', 77, false);
create function tools.folded(t text) returns text immutable language sql as 'select lower(t)';

create table people (
    id bigint generated always as identity (start 100 increment 3) primary key,
    gone int,
    number serial unique,
    ticket int default nextval('tickets'),
    email tools.citext not null unique,
    name text collate tools.plain check (name <> ''),
    initial text generated always as (tools.folded(left(name, 1))) stored,
    moods mood[] default '{sad}',
    home address,
    hours span,
    wait interval,
    data jsonb,
    photo bytea
) with (fillfactor = 80);
alter table people drop gone;
create index by_name on people (tools.folded(name) desc) include (id) where name is not null;
create index by_data on people using gin (data);
insert into people (email, name, home, hours, wait, data, photo) values
    ('Ann@example.org', E'Ann\t\\N\n', ('Main "St"', 'calm', 5), '[1.5,2)', '1 mon -2 days', '{"a": [1]}', '\x00ff'),
    ('bob@example.org', null, null, 'empty', null, 'null', '');
alter table people add constraint long_names check (length(name) > 50) not valid;

create table "Odd ""Schema"""."Order; --" (
    "Select" int primary key,
    "a b" bigint references people on delete cascade deferrable initially deferred,
    room int,
    during int4range,
    exclude using gist (room with =, during with &&)
);
insert into "Odd ""Schema"""."Order; --" values (1, 100, 1, '[1,5)'), (2, 103, 1, '[5,9)');

create table sales (id serial, day date, region text, total price check (total < 1000),
    buyer bigint references people, primary key (id, day, region)) partition by range (day);
create index by_total on sales (total);
create table sales_2024 partition of sales for values from ('2024-01-01') to ('2025-01-01')
    partition by list (region);
create table sales_2024_eu partition of sales_2024 for values in ('eu');
create table tools.sales_2024_rest partition of sales_2024 default;
create table sales_other partition of sales default;
insert into sales (day, region, total, buyer)
    values ('2024-03-01', 'eu', 1.5, 100), ('2024-04-01', 'us', 2, 103), ('1999-01-01', 'eu', 3, null);

create table animals (name text primary key, legs int check (legs >= 0));
create table birds (wings float4 default 2) inherits (animals);
alter table birds alter legs set not null;
insert into animals values ('cat', 4);
insert into birds values ('owl', 2, 'NaN');

create table nothing ();
insert into nothing default values;
